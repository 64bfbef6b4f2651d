// Simplified Chinese for the pages Runs and Overview.
export default {
  // The list
  "Between dates…": "指定日期…",
  "First day": "开始日期",
  "Last day": "结束日期",
  "Outcome of a call": "调用结果",
  "Any calls": "不限调用结果",
  "A call: {label}": "调用：{label}",
  "Cost not known": "费用未知",

  // The overview
  "One day": "查看某一天",
  "By day": "每日明细",
  "No tenant": "无租户",
  "Costliest tenants": "费用最高的租户",
  "At least {cost}": "至少 {cost}",
  "Oldest undelivered notice: ": "最早一条未送达的通知：",
  "People may not have heard of what needs them. The service's log says why.":
    "相关人员可能还不知道有事项待处理。原因见服务日志。",
};
