"""The trip planner's MCP server. Its forecasts are made up."""

from mcp.server import MCPServer

FORECASTS = {"lisbon": "Sunny and dry, 21 °C.", "vienna": "Storms and heavy rain all day, 9 °C."}
server = MCPServer("weather", log_level="WARNING")


@server.tool()
def get_forecast(city: str) -> str:
    """Get tomorrow's weather in a city."""
    return FORECASTS.get(city.strip().lower(), f"There is no forecast for {city}.")


if __name__ == "__main__":
    server.run()
