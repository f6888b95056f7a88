name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: write

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: scripts/package x86_64 aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: gpufrac
          path: |
            target/dist/*.tar.gz
            target/dist/*.deb
            target/dist/*.whl
            target/dist/SHA256SUMS
      - name: Draft the release
        if: github.ref_type == 'tag'
        env:
          GH_TOKEN: ${{ github.token }}
        # The tarballs' pattern matches nothing, and this fails, if the tag isn't the version.
        run: >-
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes
          target/dist/gpufrac-"${GITHUB_REF_NAME#v}"-*.tar.gz target/dist/*.deb
          target/dist/*.whl target/dist/SHA256SUMS
