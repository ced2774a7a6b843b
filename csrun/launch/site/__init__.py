"""The site file, in which an administrator sets the defaults and limits for all jobs."""
