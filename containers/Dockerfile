# From the top of the source tree:
#   docker build --file containers/Dockerfile --tag csrun .
# The base is a Debian or Ubuntu with Python 3.11 or newer, or any image that has such a Python and g++.
ARG BASE_IMAGE=debian:bookworm-slim
FROM $BASE_IMAGE
ARG PIP_OPTIONS=

# The dependencies come first, so that a change to csrun does not install torch again.
COPY containers/install.sh constraints.txt setup.cfg /usr/src/csrun/
RUN cd /usr/src/csrun && sh install.sh dependencies $PIP_OPTIONS

COPY . /usr/src/csrun
RUN cd /usr/src/csrun && sh install.sh csrun $PIP_OPTIONS && rm -r /usr/src/csrun

ENV PATH=/opt/csrun/bin:$PATH
