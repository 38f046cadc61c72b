# Any image with Python 3.14, its venv module and useradd. On 3.15, memory and knowledge are not available.
ARG BASE_IMAGE=python:3.14.8-slim-trixie

FROM ${BASE_IMAGE} AS build
RUN python -m venv /opt/perdure
WORKDIR /build
# The links in src/perdure point at the three folders beside src, so all four keep their places.
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY workflows workflows
COPY activities activities
COPY worker worker
RUN /opt/perdure/bin/pip install --no-cache-dir -c constraints.txt ".[bedrock,gemini]"

FROM ${BASE_IMAGE}
# A new volume takes its owner from the folder that it is mounted on, so /cache is made here.
RUN useradd --create-home --uid 10001 perdure && install -d -o perdure -g perdure /app /cache
COPY --from=build /opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    PERDURE_CACHE=/cache \
    HF_HOME=/cache/huggingface \
    PERDURE_HEALTH_HOST=0.0.0.0 \
    PERDURE_HEALTH_PORT=8080
USER 10001
WORKDIR /app
# The long start is for the default model, which is fetched and converted on first use.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD python -c "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/health' % os.environ['PERDURE_HEALTH_PORT'])"
CMD ["perdure", "worker", "perdure.demo"]
