"""Serve the HTML pages of local results."""

from errorbar.viewer.routes import ViewerRoutes
from errorbar.viewer.server import serve_viewer

__all__ = ["ViewerRoutes", "serve_viewer"]
