"""What any program needs: files, a cache, child processes, threads and progress."""
