"""The stages of a build, and the pipeline that puts them in order."""
