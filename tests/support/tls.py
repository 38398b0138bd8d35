import ssl

import trustme

UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # spares each client loading the CAs


class Authority:
    """A certificate authority of the test's own, with one certificate."""

    def __init__(self, folder, name="ca", names=("127.0.0.1", "localhost"), **validity):
        self._authority = trustme.CA()
        self._leaf = self._authority.issue_cert(*names, **validity)
        self.ca, self.cert, self.key = (
            str(folder / f"{name}-{part}.pem") for part in ("ca", "cert", "key")
        )
        self._authority.cert_pem.write_to_path(self.ca)
        self._leaf.cert_chain_pems[0].write_to_path(self.cert)
        self._leaf.private_key_pem.write_to_path(self.key)

    def server(self, require_client=False):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._leaf.configure_cert(context)
        if require_client:
            self._authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def client(self):
        return ssl.create_default_context(cafile=self.ca)
