"""Parse users' YAML, JSON, CSV, xlsx and zip files, with a file and line for each error."""
