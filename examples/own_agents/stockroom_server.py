"""An MCP server with one tool."""

from mcp.server.fastmcp import FastMCP

server = FastMCP("stockroom", log_level="WARNING")


@server.tool()
def count_stock(item: str) -> int:
    """How many of an item, such as "bolts", are in stock."""
    return {"bolts": 240, "hinges": 17}.get(item.lower(), 0)


if __name__ == "__main__":
    server.run()
