# perdure run "Where is order A1?" --app examples/yaml_desk/app.yaml
lifespan: desk_tools:lifespan

agents:
  - name: orders
    instructions: |
      You help the customers of ${SHOP_NAME:-Café Corner} with their orders.
      Look an order up before you say anything about it.
    budget: {steps: 6, seconds: 600}
    tools:
      - tool: desk_tools:get_order
        effect: read
      - tool: desk_tools:cancel_order
        approval: true
        version: 1.10
