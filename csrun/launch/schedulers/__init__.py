"""Schedulers decide where and when a job runs."""
