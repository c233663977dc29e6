"""`pinfold mcp`, through the official client."""

import asyncio
import base64
import os

import pytest
from daemons import PROGRAMS
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client, types


def converse(arguments, conversation):
    async def main():
        server = StdioServerParameters(
            command=str(PROGRAMS / "pinfold"), args=["mcp", *arguments], env=dict(os.environ)
        )
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()
            await conversation(
                session, lambda code: session.call_tool("run_python", {"code": code})
            )

    asyncio.run(main())


def texts(result):
    return [part.text for part in result.content]


def test_state_output_and_errors(any_backend):
    async def conversation(session, run):
        (tool,) = (await session.list_tools()).tools
        assert (tool.name, tool.inputSchema["required"]) == ("run_python", ["code"])
        assert texts(await run("x = 6")) == ["(no output)"]
        assert texts(await run("print('é'); x * 7")) == ["é", "42"]
        failed = await run("print('before'); 1 / 0")
        assert (failed.isError, texts(failed)[0], "ZeroDivisionError" in texts(failed)[1]) == (
            True,
            "before",
            True,
        )
        assert len(texts(await run("'y' * 10**6"))[0]) < 51_000
        with pytest.raises(McpError):
            await session.call_tool("run_python", {"source": "1"})

    converse(["--backend", any_backend], conversation)


def test_images_and_arrays():
    async def conversation(_session, run):
        for code in (
            "import matplotlib.pyplot as plt\nplt.plot([1]); plt.show()",
            "from PIL import Image\nImage.new('RGB', (2, 2))",
        ):
            (image,) = (await run(code)).content
            assert (image.mimeType, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
        assert texts(await run("import numpy; numpy.arange(3)")) == ["[0 1 2]"]

    converse(["--package", "matplotlib"], conversation)


def test_a_cancelled_call_stops_its_step():
    async def conversation(session, run):
        await run("keep = 1")
        cancel = types.CancelledNotification(
            params=types.CancelledNotificationParams(requestId=session._request_id)
        )
        endless = asyncio.ensure_future(run("while True: pass"))
        await asyncio.sleep(0.3)
        await session.send_notification(types.ClientNotification(cancel))
        assert texts(await run("keep")) == ["1"]
        endless.cancel()

    converse(["--timeout", "inf"], conversation)
