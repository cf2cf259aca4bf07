"""What may leave a site: its policy, the stages that an upload passes through, and the records."""
