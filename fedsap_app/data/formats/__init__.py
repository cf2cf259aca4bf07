"""Opening image files as cameras, scanners and microscopes write them, at their full depth."""
