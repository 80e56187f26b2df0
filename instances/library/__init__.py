"""What instances exist: the families, the builder, names, pools, config files and plugins."""
