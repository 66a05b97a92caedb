"""Running a bundle: scheduling, caches and sampling, over either executor."""
