"""This process and its place in the job: its rank, its stderr, its mapped files and its report at exit."""
