from mcp.server.fastmcp import FastMCP

server = FastMCP("shouting")


@server.tool()
def shout(text: str) -> str:
    """Returns the text in capitals."""
    return text.upper()


server.run()
