# The image of `gpuquota integrate kubernetes`, for the broker and the driver:
#
#     docker build --file Containerfile --tag IMAGE .
#
# BASE is any image of Debian's family with Python 3.11 or later and its venv module.
ARG BASE=python:3.12-slim-bookworm

FROM $BASE AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev make
COPY . /source
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/source[kubernetes]"

FROM $BASE
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
CMD ["gpuquota", "--help"]
