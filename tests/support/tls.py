import trustme


def make_certificates(directory):
    """Returns the files of a new CA, and of a certificate and key for loopback."""
    authority = trustme.CA()
    issued = authority.issue_cert("localhost", "127.0.0.1")
    blobs = {
        directory / "ca.pem": authority.cert_pem,
        directory / "cert.pem": issued.cert_chain_pems[0],
        directory / "key.pem": issued.private_key_pem,
    }
    for path, blob in blobs.items():
        path.write_bytes(blob.bytes())
    return list(blobs)
