"""The csctl command, which lists and manages jobs and checks a site's setup."""
