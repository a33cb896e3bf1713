"""A real Ethereum node on loopback, which mines only when it is told to, and a relay that can lose its messages."""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from eth_account import Account

from stage import PATIENCE, eventually

CHAIN_ID = 31337
GWEI, ETHER = 10**9, 10**18
REVERTS = "0x5f5ffd"


def post(url, body):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
        return reply.read()


class Anvil(contextlib.ExitStack):
    """A block is final two blocks later. `payer` has 100 ether, and `payee` has nothing."""

    def __init__(self, folder, *flags):
        super().__init__()
        assert shutil.which("anvil"), "anvil is not on the PATH; scripts/test installs it"
        options = ["--host", "127.0.0.1", "--port", "0", "--accounts", "0", "--slots-in-an-epoch", "1"]
        log = folder / "anvil.log"
        with log.open("w") as output:
            command = ["anvil", *options, "--cache-path", folder / "anvil", *(flags or ["--no-mining"])]
            process = self.enter_context(subprocess.Popen(command, stdout=output))
        self.callback(process.kill)
        self.url = "http://" + eventually(lambda: re.search(r"Listening on (\S+)\n", log.read_text()))[1]
        self.payer, self.payee = Account.create(), Account.create().address
        self.fund(self.payer.address, 100 * ETHER)
        self.mine(3)

    def ask(self, method, *params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = json.loads(post(self.url, json.dumps(request).encode()))
        assert "error" not in reply, reply
        return reply["result"]

    def mine(self, blocks=1):
        for _ in range(blocks):
            self.ask("evm_mine")

    def fund(self, address, wei):
        self.ask("anvil_setBalance", address, hex(wei))

    def balance(self, address):
        return int(self.ask("eth_getBalance", address, "latest"), 16)

    def nonce(self):
        return int(self.ask("eth_getTransactionCount", self.payer.address, "latest"), 16)

    def pool(self):
        content = self.ask("txpool_content")
        return [it for part in content.values() for sender in part.values() for it in sender.values()]

    def mined(self):
        numbers = range(int(self.ask("eth_blockNumber"), 16) + 1)
        return [it for n in numbers for it in self.ask("eth_getBlockByNumber", hex(n), True)["transactions"]]

    def spend_nonce(self, nonce):
        """Somebody else with the payer's key sends a transaction, at a fee that outbids any other."""
        fees = {"maxFeePerGas": 900 * GWEI, "maxPriorityFeePerGas": 900 * GWEI}
        fields = {"chainId": CHAIN_ID, "nonce": nonce, "to": self.payer.address, "gas": 21_000} | fees
        self.ask("eth_sendRawTransaction", self.payer.sign_transaction(fields).raw_transaction.to_0x_hex())

    @contextlib.contextmanager
    def mining(self, base_fee=None):
        """Makes blocks for as long as it lasts."""
        done = threading.Event()

        def mine():
            while not done.wait(0.03):
                if base_fee:
                    self.ask("anvil_setNextBlockBaseFeePerGas", hex(base_fee))
                self.mine()

        thread = threading.Thread(target=mine)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


class Relay(ThreadingHTTPServer):
    """Stands between an agent and a node. `meddle(method, forward)` gives the reply to each request, if any."""

    def __init__(self, node):
        self.node, self.broadcasts, self.meddle = node, [], lambda method, forward: forward()
        super().__init__(("127.0.0.1", 0), _Forward)
        self.url = f"http://127.0.0.1:{self.server_port}/v3/secret-of-the-url"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(body) if body else {"method": None}
        if request["method"] == "eth_sendRawTransaction":
            self.server.broadcasts.append(request["params"][0])
        reply = self.server.meddle(request["method"], lambda: post(self.server.node.url, body)) if body else None
        with contextlib.suppress(OSError):
            if reply is not None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(reply)

    def log_message(self, *_):
        pass
