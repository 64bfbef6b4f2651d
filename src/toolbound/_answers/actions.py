"""The actions that an answer may claim, in English and Chinese, and how a tool's name or a result shows each."""

from typing import NamedTuple


class Action(NamedTuple):
    """All but the last two fields are patterns.

    Attributes:
        english: Its past participles.
        chinese: Its verbs.
        stem: What a tool's name or a result has in it, if it is about this action.
        follows: The actions that may bring it about, as a cancellation brings a refund.
        is_vague: An answer may do it too, as in "I have added the totals", or it says nothing of what was done.
    """

    name: str
    english: str
    chinese: str
    stem: str
    follows: tuple[str, ...] = ()
    is_vague: bool = False


ACTIONS = (
    Action(
        "order",
        "ordered|booked|rebooked|reserved|purchased|bought|rescheduled|subscribed|enrolled|registered",
        "下单|下好单|下了单|订购|预订|预定|预约|购买|采购|订票|出票|报名|注册|订阅|开通|订好|买好|拍下|补货",
        r"order|book|reserv|purchas|buy|checkout|schedul|appoint|subscri|enrol|regist|restock|订|预约|购|报名|注册|开通",
        follows=("change", "create"),
    ),
    Action(
        "cancel",
        "cancell?ed|voided|revoked|terminated|unsubscribed",
        "取消|撤销|撤回|作废|退订|注销|解约",
        r"cancel|void|revok|terminat|unsubscri|取消|撤|作废|退订|注销|解约",
        follows=("refund", "change", "delete"),
    ),
    Action(
        "refund",
        "refunded|reimbursed|credited|compensated",
        "退款|退费|退货|退票|退还|退回|退给|赔付|补偿|返还|退钱",
        r"refund|reimburs|return|credit|compensat|退|赔|补偿|返还",
        follows=("cancel", "change", "pay", "send"),
    ),
    Action(
        "pay",
        "paid|charged|transferred|wired|debited|deposited|withdrawn|renewed",
        "支付|付款|扣款|扣费|转账|汇款|打款|充值|缴费|提现|续费|转接",
        r"pa(?:y|id)|charg|transfer|wire|debit|deposit|withdraw|renew|bill|付|扣|转|汇款|打款|充值|缴|提现|续费",
        follows=("order", "change", "refund"),
    ),
    Action(
        "ship",
        "shipped|dispatched",
        "发货|寄出|补发",
        r"ship|dispatch|deliver|transit|track|货|寄|物流|快递|签收",
        ("order", "change"),
    ),
    Action(
        "send",
        "sent|emailed|e-mailed|mailed|forwarded|notified|issued|escalated|published",
        "发送|发放|通知|转发|转交|上报|发布|开具|开票",
        r"sen[dt]|mail|forward|notif|issue|escalat|publish|sms|invoice|发|通知|转交|上报|开具|开票",
        follows=("order", "cancel", "refund", "pay", "ship", "change", "create", "delete"),
    ),
    Action(
        "change",
        "updated|changed|modified|upgraded|downgraded|exchanged|switched|reset|adjusted|corrected|moved|extended|added"
        "|applied|activated|deactivated|enabled|disabled|locked|unlocked|frozen|blocked|assigned|closed|set",
        "修改|更改|更新|变更|更换|改签|换货|升级|重置|调整|设置|添加|绑定|解绑|冻结|解冻|挂失|锁定|启用|停用|关闭|分配|改[为成好]",
        r"updat|chang|modif|edit|grad|switch|reset|adjust|mov|extend|add|appl|activat|abl|lock|fr[eo]+z|assign|clos|set"
        r"|改|更|换|升级|重置|调整|设置|添加|绑|冻|挂失|锁|用|关闭|分配",
        is_vague=True,
    ),
    Action(
        "create",
        "created|opened|saved|scheduled",
        "创建|新建|保存|登记|安排",
        r"creat|open|sav|schedul|new|建|保存|登记|安排",
        is_vague=True,
    ),
    Action(
        "operate",
        "restarted|rebooted|stopped|deployed|rolled back|pushed|merged|committed|installed|uploaded|scaled",
        "重启|回滚|部署|推送|合并|安装|上传|扩容",
        "restart|reboot|stop|deploy|roll|push|merg|commit|install|upload|scal|重启|回滚|部署|推送|合并|安装|上传|扩容",
        is_vague=True,
    ),
    Action(
        "delete",
        "deleted|removed|erased|cleared",
        "删除|移除|清空|清除",
        r"delet|remov|eras|clear|删|移除|清",
        is_vague=True,
    ),
)
# A verb that leaves it to its noun to say what was done, as in "the refund has been processed".
ANY_ACTION = Action(
    "any",
    "placed|processed|submitted|completed?|confirmed|initiated|made|filed|raised|approved|arranged|executed|done"
    "|successful",
    "办理|办好|办妥|处理|提交|完成|受理|发起|申请|执行|操作|生效|生成|到账|搞定",
    "",
    is_vague=True,
)
# The nouns that name an action, and the other things that a backend keeps.
NOUNS = {
    "cancel": "cancell?ation|取消|退订",
    "refund": "refund|reimbursement|return|退款|退货|退费|款项",
    "change": "upgrade|exchange|change|update|modification|修改|变更|改签|换货",
    "pay": "payment|transfer|charge|transaction|支付|付款|转账",
    "order": "order|booking|reservation|purchase|appointment|subscription|订单|下单|预订|预约",
}
RECORDS = (
    r"\b(?:address|account|ticket|password|card|profile|phone number|invoice|coupon|voucher|cart|membership|flight)"
    r"|地址|账[户号]|工单|密码|银行卡|信用卡|手机号|发票|优惠券|购物车|会员|套餐|航班|机票"
)
