"""What every package uses: errors, files, names, seeds, tables and the machine."""
