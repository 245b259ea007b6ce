FROM python:3.13-slim
COPY . /src
RUN pip install --no-cache-dir "/src[postgres]" && rm -r /src && useradd --create-home rankwatch \
    && install -d -o rankwatch -m 700 /state
USER rankwatch
ENV XDG_STATE_HOME=/state
EXPOSE 7430
ENTRYPOINT ["rankwatch"]
CMD ["serve", "--host", "0.0.0.0"]
