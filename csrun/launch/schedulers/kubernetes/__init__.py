"""The Kubernetes scheduler. The program that runs in each pod is containers/pod.py."""
