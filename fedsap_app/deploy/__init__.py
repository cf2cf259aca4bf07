"""Real federations: writing the folder for each machine, and running a machine from it."""
