"""The science, one package a stage. Stages know nothing of the command line, the output folder or dask."""
