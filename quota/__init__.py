"""What every part may import: sizes, options, the config, errors and both protocols. No I/O or clock."""
