"""One module a format. Each has `dumps(result, run)`, which returns the whole report."""
