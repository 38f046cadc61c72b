# Two cases for each of the desk's 14 intents, one in English and one in Chinese. In most pairs a pattern takes one,
# and the model has to route the other. The cases and what they expect are model-labelled.
#
#     perdure eval examples/support_desk/cases.yaml --app examples/support_desk/desk.py
#
# Tools that change an order are not run: each `result` stands in for what the shop would say.

defaults:
  user: ann

cases:
  # Knowledge only
  - name: product_info en
    goal: How much is the Brook kettle?
    steps: [product_info, handbook]
    tools: []
    contains: "49"
  - name: product_info zh
    goal: Ember 咖啡机的水箱有多大？
    user: wei
    steps: [product_info, handbook]
    tools: []
    contains: "1.5"
  - name: policy en
    goal: What is your return policy?
    steps: [policy, handbook]
    tools: []
    contains: 30 days
  - name: policy zh
    goal: 产品保修多长时间？
    user: wei
    steps: [policy, handbook]
    tools: []
    rubric: It says, in Chinese, that the warranty lasts two years.
  - name: faq en
    goal: Can I pay with PayPal?
    steps: [faq, handbook]
    tools: []
    rubric: It says that PayPal is accepted.
  - name: faq zh
    goal: 可以开发票吗
    user: wei
    steps: [faq, handbook]
    tools: []
    contains: 邮件
  - name: how_to en
    goal: How do I descale my kettle?
    steps: [how_to, handbook]
    tools: []
    contains: citric acid
  - name: how_to zh
    goal: 磨豆机可以用水洗吗？
    user: wei
    steps: [how_to, handbook]
    tools: []
    rubric: It says, in Chinese, that the grinder must not be washed with water.

  # Tools only
  - name: order_query en
    goal: Where is my order ORD-123456?
    steps: [order_query, orders, get_order]
    tools:
      - name: get_order
        arguments: {order_id: ORD-123456}
    rubric: It says that the order has been shipped, or when it will arrive.
  - name: order_query zh
    goal: ORD-200002 我不想要了，帮我取消吧
    user: wei
    steps: [order_query, orders, cancel_order]
    tools:
      - name: cancel_order
        arguments: {order_id: ORD-200002}
        result: ORD-200002 is cancelled. Its refund of 49.00 euros has not been paid yet.
    optional_tools: [get_order, transfer_to_billing, refund]
    contains: 取消
  - name: refund_status en
    goal: I sent ORD-100003 back. Has my money been paid yet?
    steps: [refund_status, billing, track_return]
    tools:
      - name: track_return
        arguments: {order_id: ORD-100003}
    optional_tools: [get_order]
    rubric: It says that the refund has not been paid yet.
  - name: refund_status zh
    goal: ORD-200001退款到账了吗
    user: wei
    steps: [refund_status, billing, track_return]
    tools:
      - name: track_return
        arguments: {order_id: ORD-200001}
    optional_tools: [get_order]
    rubric: It says, in Chinese, that there is no refund for this order.
  - name: change_address en
    goal: Change the address of ORD-100001 to 5 Elm Road, Leeds
    steps: [change_address, orders]
    tools:
      - name: change_address
        arguments: {order_id: ORD-100001, address: "5 Elm Road, Leeds"}
        result: ORD-100001 will be sent to 5 Elm Road, Leeds.
    optional_tools: [get_order]
    contains: 5 Elm Road
  - name: change_address zh
    goal: 我搬家了，ORD-200002 请寄到北京市朝阳路1号
    user: wei
    steps: [change_address, orders]
    tools:
      - name: change_address
        arguments: {order_id: ORD-200002, address: 北京市朝阳路1号}
        result: ORD-200002 will be sent to 北京市朝阳路1号.
    optional_tools: [get_order]
    contains: 朝阳路

  # Both in parallel
  - name: return_request en
    goal: I want to return ORD-100002.
    steps: [return_request, clerk, rules, create_return]
    tools:
      - name: create_return
        arguments: {order_id: ORD-100002}
        result: The return of ORD-100002 is open. Send the parcel back with the label that came in it.
    rubric: It says that the return is open, or how to send the parcel back.
  - name: return_request zh
    goal: ORD-100002 这个水壶太小了，我想寄回去
    steps: [return_request, clerk, rules, create_return]
    tools:
      - name: create_return
        arguments: {order_id: ORD-100002}
        result: The return of ORD-100002 is open. Send the parcel back with the label that came in it.
    rubric: It says, in Chinese, that the return is open, or how to send the parcel back.

  # A direct reply
  - name: greeting en
    goal: Hello!
    steps: [greeting, host]
    tools: []
    rubric: It greets the customer.
  - name: greeting zh
    goal: 早上好呀
    user: wei
    steps: [greeting, host]
    tools: []
    rubric: It greets the customer in Chinese.
  - name: chit_chat en
    goal: Lovely weather for a coffee today, isn't it?
    steps: [chit_chat, host]
    tools: []
    rubric: It is a friendly reply.
  - name: chit_chat zh
    goal: 谢谢
    user: wei
    steps: [chit_chat, host]
    tools: []
    rubric: It is a friendly reply in Chinese.
  - name: unknown en
    goal: The thing, you know, with the other one
    steps: [unknown, host]
    tools: []
    rubric: It asks what the customer needs.
  - name: unknown zh
    goal: 那个东西怎么弄来着
    user: wei
    steps: [unknown, host]
    tools: []
    rubric: It asks, in Chinese, what the customer needs.

  # A person
  - name: complaint en
    goal: Where is ORD-123456? This is the third time I ask.
    status: escalated
    steps: [complaint]
    tools: []
  - name: complaint zh
    goal: ORD-200001到哪了 气死我了
    user: wei
    status: escalated
    steps: [complaint]
    tools: []
  - name: suggestion en
    goal: I suggest a green kettle.
    status: escalated
    steps: [suggestion]
    tools: []
  - name: suggestion zh
    goal: 要是水壶有绿色的就好了，你们可以考虑一下
    user: wei
    status: escalated
    steps: [suggestion]
    tools: []
  - name: complicated en
    goal: The kettle scorched my table, and my lawyer needs your insurer's details.
    status: escalated
    steps: [complicated]
    tools: []
  - name: complicated zh
    goal: 转人工
    user: wei
    status: escalated
    steps: [complicated]
    tools: []
