# Any image with sh and Python 3.11 to 3.13 will do. Add @sha256:DIGEST to pin it to the byte.
ARG BASE=python:3.11.14-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
RUN python3 -m venv tools && tools/bin/pip install hatchling==1.33.0
COPY pyproject.toml requirements-dev.txt README.md ./
COPY src src
RUN tools/bin/hatchling build --target wheel \
    && python3 -m venv --without-pip /opt/tailgate \
    && tools/bin/pip --python /opt/tailgate/bin/python install \
        --only-binary :all: --constraint requirements-dev.txt dist/*.whl

FROM ${BASE}
COPY --from=build /opt/tailgate /opt/tailgate
RUN install --directory --owner 65532 --group 65532 /var/lib/tailgate
# The one folder that is written: the store, its key and matplotlib's list of fonts.
WORKDIR /var/lib/tailgate
VOLUME /var/lib/tailgate
ENV PATH=/opt/tailgate/bin:$PATH MPLCONFIGDIR=/var/lib/tailgate/.matplotlib PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080 8090 9464
ENTRYPOINT ["tailgate"]
CMD ["serve", "--listen", "0.0.0.0:8080", "--admin-listen", "0.0.0.0:9464"]
