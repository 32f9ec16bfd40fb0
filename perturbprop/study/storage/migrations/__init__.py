"""One module for each earlier format of a study's folder, which brings it into the next one's shape as it is read."""
