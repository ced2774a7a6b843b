"""The csctl command: look at jobs and the cluster, and check a site."""
