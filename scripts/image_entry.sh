#!/bin/sh
# Run a command through NVIDIA's entry script, which checks the driver and the shared memory,
# if the base has that script.
nvidia=/opt/nvidia/nvidia_entrypoint.sh
if [ -x "$nvidia" ]; then
  exec "$nvidia" "$@"
fi
exec "$@"
