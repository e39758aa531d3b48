"""The package's version. The build backend reads it from this file."""

VERSION = "0.2.0.dev0"
