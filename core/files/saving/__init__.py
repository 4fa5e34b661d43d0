"""Writing without risk: plan the files, fill them in a hidden folder, check them, then rename."""
