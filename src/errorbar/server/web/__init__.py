"""The team server's REST API and pages."""

from errorbar.server.web.app import serve_team_server

__all__ = ["serve_team_server"]
