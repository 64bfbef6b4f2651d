// Simplified Chinese for the pages Runs and Overview.
export default {};
