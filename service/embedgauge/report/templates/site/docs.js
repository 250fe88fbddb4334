// The document names no server, so without this a path prefix would be lost.
fetch("openapi.json").then(reply => reply.json()).then(spec => SwaggerUIBundle({
  spec: { ...spec, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
  dom_id: "#api",
  deepLinking: true,
  tryItOutEnabled: true,
  requestInterceptor: request => {
    request.headers["X-Requested-With"] = "embedgauge";
    return request;
  },
}));
