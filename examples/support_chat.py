"""网店客服：退款等主管审批，顾客照常聊天；主管还可以改了金额再批。

每条命令都是一个新进程。对话存在 runs.db，订单存在 shop.db，所以隔天再批也没问题。

python examples/support_chat.py say "订单 7 的耳机有杂音，我要退 500 元。"
python examples/support_chat.py say "对了，我的键盘到哪了？"
python examples/support_chat.py approve RUN CALL 300    # 不写金额就照原数退；驳回用 deny RUN CALL 理由
"""

import sys
from typing import Annotated

from pydantic import Field
from sqlalchemy import create_engine, select, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from toolbound import Agent, Caller, Context, Finished, Limits, Run, ToolboundError, ToolError, tool

SYSTEM = """你是一家网店的客服，说话简短、客气。订单情况一律先查再答。
退款要经主管审批：批下来之前不要说已经退了，批下来之后以实际退款金额为准。"""

engine = create_engine("sqlite:///shop.db")


class Base(DeclarativeBase):
    pass


class Order(Base):
    """金额的单位都是元。"""

    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    item: Mapped[str]
    shipping: Mapped[str]
    paid: Mapped[int]
    refunded: Mapped[int] = mapped_column(default=0)


@tool(effect="read")
def my_orders(ctx: Context) -> list[Order]:
    """查询这位顾客的全部订单：商品、物流、实付和已退金额（元）。"""
    # 顾客是谁由 ctx.caller 决定，模型看不到，也改不了。
    with Session(engine) as db:
        return list(db.scalars(select(Order).where(Order.customer == ctx.caller.id)))


def may_refund(ctx: Context, args: dict) -> bool:
    """只能退自己的订单，且不超过可退余额。送审前、执行前各查一次，主管改过的金额也不例外。"""
    with Session(engine) as db:
        order = db.get(Order, args["order_id"])
    return order is not None and order.customer == ctx.caller.id and args["amount"] <= order.paid - order.refunded


@tool(effect="write", authorize=may_refund, approval=True)
def refund(order_id: int, amount: Annotated[int, Field(gt=0)]) -> str:
    """给订单退款，原路退回。

    Args:
        order_id: 订单号。
        amount: 退款金额（元）。
    """
    # 检查之后，别的系统也可能退过款，所以余额最终由这条 UPDATE 把关。
    refundable = update(Order).where(Order.id == order_id, Order.paid - Order.refunded >= amount)
    with engine.begin() as db:
        if not db.execute(refundable.values(refunded=Order.refunded + amount)).rowcount:
            raise ToolError("可退余额不足，没有退款。")
    return f"订单 {order_id} 已退款 {amount} 元。"


def notify_approver(ctx: Context, event: object) -> None:
    """运行停下来等审批时通知主管。上线时把 print 换成钉钉、飞书或企业微信的机器人。"""
    if isinstance(event, Finished):
        for call in event.run.pending:
            if call.cause:
                print(f"【通知主管】刚才的审批没有生效：{call.cause}")
            order_id, amount = call.arguments["order_id"], call.arguments["amount"]
            print(f"【通知主管】顾客 {ctx.caller.id} 的订单 {order_id} 申请退款 {amount} 元")
            print(f"【通知主管】同意请执行：approve {ctx.run_id} {call.id}")


agent = Agent(
    "claude-opus-5-5",
    [my_orders, refund],
    system=SYSTEM,
    journal="runs.db",
    on_event=notify_approver,
    limits=Limits(wait=3 * 24 * 3600),  # 三天没人批，申请就作废。
)


def say(customer: str, message: str) -> Run:
    # 一位顾客一段对话。上一句还没答完又来一句（“等等，改成 300”），就并入正在进行的那次运行。
    return agent.run(message, conversation=f"chat-{customer}", caller=Caller(customer), if_busy="join")


def approve(run_id: str, call_id: str, amount: int | None = None) -> Run:
    asked = next((call.input for call in agent.get(run_id).pending if call.id == call_id), {})
    # 记录里两个金额都在：模型申请的是 call.asked，实际执行的是 call.input。
    agent.approve(run_id, call_id, by="主管", input=None if amount is None else asked | {"amount": amount})
    # 不管这期间又聊了多少句，答复都接在对话的末尾。
    return agent.resume(run_id)


def deny(run_id: str, call_id: str, reason: str) -> Run:
    agent.deny(run_id, call_id, by="主管", reason=reason)
    return agent.resume(run_id)


def open_shop() -> None:
    """第一次运行时建表，并放入几条演示订单。"""
    Base.metadata.create_all(engine)
    with Session(engine) as db, db.begin():
        if not db.get(Order, 7):
            db.add(Order(id=7, customer="u17", item="蓝牙耳机", shipping="已签收", paid=500))
            db.add(Order(id=8, customer="u17", item="机械键盘", shipping="已到武汉转运中心", paid=399))
            db.add(Order(id=9, customer="u42", item="台灯", shipping="待发货", paid=129))


def main(arguments: list[str]) -> None:
    open_shop()
    match arguments:
        case ["say", message]:
            run = say("u17", message)
        case ["approve", run_id, call_id]:
            run = approve(run_id, call_id)
        case ["approve", run_id, call_id, amount] if amount.isdecimal():
            run = approve(run_id, call_id, int(amount))
        case ["deny", run_id, call_id, reason]:
            run = deny(run_id, call_id, reason)
        case _:
            sys.exit("用法：support_chat.py say 消息 | approve RUN CALL [整数金额] | deny RUN CALL 理由")
    if run.status == "answered":
        print(f"客服：{run.text}")
    elif run.status == "waiting":
        print("客服：退款申请已提交主管审批。等待期间，您可以继续问我别的问题。")
    else:
        sys.exit(f"没能答复（{run.reason}）。{run.error.message if run.error else ''}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ToolboundError as error:
        sys.exit(str(error))
