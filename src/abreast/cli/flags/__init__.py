"""From a command line and a YAML file to typed settings. The flags are the fields of dataclasses."""
