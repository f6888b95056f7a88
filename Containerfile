# The build context is an unpacked release tarball. See docs/guides/containers.md.
ARG BASE=ubuntu:24.04

# For any glibc image: COPY --from=gpufrac-layer / /
FROM scratch AS layer
COPY container/ /
COPY bin/gpufrac /usr/bin/
COPY lib/libgpufrac.so /usr/lib/
COPY lib/gpufrac/ /usr/lib/gpufrac/
COPY share/doc/gpufrac/LICENSE /usr/share/doc/gpufrac/

# To build on: FROM gpufrac
FROM ${BASE} AS image
COPY --from=layer / /
