name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: docker build --target test --tag trtq:test .
      - run: docker run --rm trtq:test sh -c 'ruff check . && ruff format --check . && mypy && lint-imports'
      # Triton's Python backend needs more shared memory than Docker's default, and repeatable
      # engine bytes need a call that its seccomp profile forbids.
      - run: docker run --rm --shm-size 1g --security-opt seccomp=unconfined trtq:test

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: docker build --target build --tag trtq:build .
      - name: Build an engine in the image
        run: >-
          docker run --rm --volume "$PWD/scripts:/scripts:ro" --entrypoint bash
          trtq:build /scripts/smoke_build.sh
