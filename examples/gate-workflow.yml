# Copy this to .github/workflows/ in a backend's repository. See docs/gate.md.
name: opcov

on:
  pull_request:
  # A run on main leaves a cache that every pull request can read.
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install this build of the backend
        run: pip install torch==2.9.0 torchvision==0.24.0 jax==0.10.2 flax==0.12.8 -e .
      # Name the repository and the commit that you take opcov from.
      - uses: OWNER/opcov@COMMIT
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: opcov-out
          path: opcov-out
