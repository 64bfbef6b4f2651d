// The suite's servers name no address, so they would listen on every interface.
const { Server } = require("node:net");

const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  if (typeof port !== "number" || typeof rest[0] === "string") return listen.call(this, port, ...rest);
  // With an address, `listen` binds later, and the suite reads the port at once. `_listen2` binds now.
  if (typeof rest[0] === "function") this.once("listening", rest[0]);
  this._listen2("127.0.0.1", port, 4);
  return this;
};
