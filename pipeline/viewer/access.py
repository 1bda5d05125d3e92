"""Who may use the viewer. Slides are patient data, and other users and web pages can reach its port too."""

import hashlib
import re
import secrets

from flask import Flask, Response, request

# Any port, since a tunnel may end on another. Any other name could be a web site's that was pointed at this machine.
OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
HEADERS = {
    # OpenSeadragon sets styles, and decodes pictures in a worker of its own making.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; style-src 'self' 'unsafe-inline'; "
    "worker-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def guard(app: Flask, token: str | None) -> None:
    """Make an app answer only its own pages and, if there is a `token`, only requests that carry it.

    The token comes in the address, as `Authorization: token ...`, or in the cookie that the address leaves.
    """
    # Browsers share cookies between ports, so each viewer needs a name of its own.
    cookie = f"wsi-pipeline-{hashlib.sha256((token or '').encode()).hexdigest()[:8]}"

    def is_token(given: str | None) -> bool:
        return bool(token and given and secrets.compare_digest(given.encode(), token.encode()))

    @app.before_request
    def check() -> Response | None:
        host = request.headers.get("Host", "")
        if not OWN_HOST.fullmatch(host) or request.headers.get("Origin") not in (None, f"http://{host}"):
            return _refusal("This viewer answers only its own pages, at 127.0.0.1 or localhost.")
        in_header = request.headers.get("Authorization", "").partition(" ")[2]
        if token and not any(map(is_token, (request.args.get("token"), request.cookies.get(cookie), in_header))):
            return _refusal("Open the whole address that `wsi-pipeline view` printed, with its token.")
        return None

    @app.after_request
    def finish(response: Response) -> Response:
        if token and response.status_code == 200 and is_token(request.args.get("token")):
            # With Strict, a link that was clicked in another site's page would not survive a reload.
            response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _refusal(message: str) -> Response:
    return Response(message, 403, mimetype="text/plain")
