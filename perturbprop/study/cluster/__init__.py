"""Running a study's tasks on Dask workers."""
