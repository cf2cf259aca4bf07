"""`compare`: planning a comparison's runs, running them side by side, and choosing settings."""
