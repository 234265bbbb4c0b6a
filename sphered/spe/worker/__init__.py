"""What runs inside a sandbox: a warm parent, and the process that it forks for each job."""
