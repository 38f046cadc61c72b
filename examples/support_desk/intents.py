"""What a customer may want, and who deals with it."""

import re

from perdure.strategies import Route

ORDER = r"(?:(?:my |the )?order |(?:我的)?订单 ?)?ORD-\d{6}(?!\d) ?"
ADDRESS = r"[\w ,#/-]{5,80}"
PRODUCT = r"(?:brook|pebble|ember|kettle|grinder|espresso machine|水壶|磨豆机|咖啡机)"

# Found anywhere in a message. They need not be complete, since the model reads whatever is not plain.
ANGER_PATTERNS = [
    r"(?i)\b(?:angry|furious|outrage\w*|ridiculous|unacceptable|disgrace\w*|scam\w*|useless|fed up|the hell|damn\w*"
    r"|fuck\w*|complain\w*)\b",
    r"投诉|生气|气死|愤怒|太差|骗子|垃圾|离谱|受够|他妈|不满意|严重|强烈",
    r"[!\uff01]{3}",
]


def match_exactly(*phrases: str) -> list[re.Pattern[str]]:
    """Match a message that says one of these, and nothing else but courtesies.

    A pattern saves the model call, so it must not match what it cannot understand. An order number alone tells no
    intent, and "Where is ORD-123456? This is the third time I ask." needs a reader who notices the tone.
    """
    courtesy = r"(?:(?:hi|hello|please|thanks|thank you|你好|您好|请问|请|谢谢)|[\s,.?\uff0c。\uff1f]){0,12}"
    return [re.compile(rf"\A{courtesy}(?:{phrase}){courtesy}\Z", re.IGNORECASE) for phrase in phrases]


# The first route with a matching pattern is taken, so anger comes first. If none matches, the model chooses.
ROUTES = [
    # A person
    Route("complaint", "Complains or sounds angry, whatever else is asked", escalate=True, patterns=ANGER_PATTERNS),
    Route(
        "suggestion",
        "Suggests an improvement",
        escalate=True,
        patterns=match_exactly(
            r"i (?:have a suggestion|suggest)\b.*", r"我?(?:有个|有一个)?建议你们.*|我有一?个建议.*"
        ),
    ),
    Route(
        "complicated",
        "Wants a person, or has a legal or tangled case",
        escalate=True,
        patterns=[r"(?i)\b(?:speak|talk) (?:to|with) (?:an? )?(?:real )?(?:human|person|manager)\b", "转人工|人工客服"],
    ),
    # Tools only
    Route(
        "order_query",
        "Asks about an order, or cancels it",
        to="orders",
        patterns=match_exactly(
            rf"(?:where is|where's|track|cancel|what is the status of) {ORDER}|when will {ORDER}arrive",
            rf"(?:查询|查一下|取消) ?{ORDER}|{ORDER}(?:到哪里?了|在哪里?|发货了吗|什么时候到)",
        ),
    ),
    Route(
        "refund_status",
        "Asks for a refund, or how a refund or return stands",
        to="billing",
        patterns=match_exactly(
            rf"(?:refund|(?:where is|what is the status of) (?:my|the) (?:refund|return) (?:for|of)) {ORDER}",
            rf"{ORDER}的?退[款货](?:到哪里?了|到账了吗|进度)",
        ),
    ),
    Route(
        "change_address",
        "Changes a delivery address",
        to="orders",
        patterns=match_exactly(
            rf"change the address (?:of|for) {ORDER}(?:to {ADDRESS})?",
            rf"把?{ORDER}的?(?:收货)?地址改[成为到]{ADDRESS}",
        ),
    ),
    # Tools and knowledge at once
    Route(
        "return_request",
        "Wants to return an order",
        to="returns",
        patterns=match_exactly(
            rf"(?:i want to |i'd like to |can i )?return {ORDER}",
            rf"我[要想]退货? ?{ORDER}|{ORDER}(?:我[要想]|可以|能)?退货吗?",
        ),
    ),
    # Knowledge only
    Route(
        "product_info",
        "Asks about a product",
        to="handbook",
        patterns=match_exactly(
            rf"(?:tell me about|how much is) the {PRODUCT}(?: {PRODUCT})?", rf"(?:{PRODUCT} ?){{1,2}}(?:多少钱|的?参数)"
        ),
    ),
    Route(
        "policy",
        "Asks about the rules for returns, shipping or warranty",
        to="handbook",
        patterns=match_exactly(
            r"what(?: is|'s) (?:your|the) \w+ policy", r"(?:你们的)?(?:退货|退款|保修|配送)政策(?:是什么|是怎样的)?"
        ),
    ),
    Route(
        "faq",
        "Asks about payment, invoices or opening hours",
        to="handbook",
        patterns=match_exactly(
            r"what are your (?:opening )?hours|(?:what|which) payment methods do you (?:accept|take)",
            r"(?:营业|客服)时间是?(?:什么|几点)?|支持哪些(?:支付|付款)方式|可以开发票吗",
        ),
    ),
    Route(
        "how_to",
        "Asks how to use or clean a product",
        to="handbook",
        patterns=match_exactly(
            rf"how (?:do i|to) (?:use|clean|descale) (?:the|my) {PRODUCT}(?: {PRODUCT})?",
            rf"{PRODUCT}(?:怎么|如何)(?:用|使用|清洁|清洗|除垢)",
        ),
    ),
    # A direct reply
    Route(
        "greeting", "Only greets", to="host", patterns=match_exactly(r"(?:hi|hello|hey|good morning|你好|您好|在吗)!?")
    ),
    Route(
        "chit_chat",
        "Small talk, thanks or goodbye",
        to="host",
        patterns=match_exactly(r"(?:how are you|thanks|thank you|bye|goodbye|你好吗|谢谢|再见)!?"),
    ),
    Route("unknown", "Unclear, or nothing to do with the shop", to="host"),
]
