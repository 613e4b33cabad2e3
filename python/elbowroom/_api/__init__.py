"""The public functions that fit in one file each. The larger ones have a folder of their own beside this one."""
