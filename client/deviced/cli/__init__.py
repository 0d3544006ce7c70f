"""The `deviced` command."""
