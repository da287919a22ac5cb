"""Run a folder's models with transformers.js in headless Chromium, which may reach nothing else."""

import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from playwright.sync_api import sync_playwright

RUN = """async ([name, isDecoder, dtype, device, feeds]) => {
    const lib = await import("/node_modules/@huggingface/transformers/dist/transformers.js");
    Object.assign(lib.env, {allowLocalModels: true, allowRemoteModels: false});
    Object.assign(lib.env, {localModelPath: "/", useBrowserCache: false});
    lib.env.backends.onnx.wasm.wasmPaths = "/node_modules/onnxruntime-web/dist/";
    const kind = isDecoder ? lib.AutoModelForCausalLM : lib.AutoModel;
    const model = await kind.from_pretrained(name, {dtype, device});
    const tensor = (row) => new lib.Tensor("int64", row.map(BigInt), [1, row.length]);
    const inputs = Object.entries(feeds).map(([key, row]) => [key, tensor(row)]);
    const outputs = await model(Object.fromEntries(inputs));
    return (outputs.logits ?? outputs.last_hidden_state).tolist();
}"""
HAS_FP16 = "async () => (await navigator.gpu.requestAdapter()).features.has('shader-f16')"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def browser(root):
    """Yield a function that runs a model below `root`, and whether WebGPU has FP16 here."""
    install = ["install", "--silent", "--ignore-scripts", "--omit=optional", "--prefix", root]
    subprocess.run(["npm", *install, "@huggingface/transformers"], check=True)
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=root))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    home = f"http://127.0.0.1:{server.server_port}/"
    with server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.route(lambda url: not url.startswith((home, "blob:")), lambda route: route.abort())
        page.goto(home)

        def run(name, dtype, device, feeds):
            page.goto(home)
            rows = {key: values[0].tolist() for key, values in feeds.items()}
            return np.array(page.evaluate(RUN, [name, "decoder" in name, dtype, device, rows]))

        yield run, page.evaluate(HAS_FP16)
        server.shutdown()
